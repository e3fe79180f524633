"""A site where Archie runs in this process, which is many times as fast as through its hooks."""

from __future__ import annotations

import contextlib
import io
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import archie
from world import Agent, Json, Site


def record(request: archie.Request) -> None:
    """What a hook does when no server answers, except that errors are raised."""
    event = archie.take_evidence(*archie.parse_request(request))
    archie.spool(event)
    archie.follow_up(event)


def request_of(agent: Agent, verb: str, feed: bytes) -> archie.Request:
    env = {name.encode(): value.encode() for name, value in agent.variables().items()}
    return archie.Request(verb, agent.harness, time.time(), env, feed, agent.world.keeps)


class LocalSite(Site):
    """Its Guard speaks only when it is asked."""

    def run(self, *args: str) -> tuple[object, str]:
        """A command's exit code, and all that it printed."""
        output = io.StringIO()
        code: object
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            try:
                code = archie.main(list(args))
            except SystemExit as leaving:  # after --help
                code = leaving.code
        return code, output.getvalue()

    def say(self, *args: str) -> str:
        return self.run(*args)[1]

    def ask(self, *args: str) -> Any:
        said = self.say(*args, "--json")
        assert said.startswith("{"), said
        return json.JSONDecoder().raw_decode(said)[0]

    def run_hooks(self, agent: Agent, payload: Json, only_guard: bool = False) -> list[str]:
        feed = json.dumps(payload).encode()
        if only_guard:
            return [archie.guard(request_of(agent, "guard", feed)).decode()]
        record(request_of(agent, "hook", feed))
        return []


@contextlib.contextmanager
def local_site(files: Mapping[str, str], kind: type[Any] = LocalSite) -> Iterator[Any]:
    """A throwaway site, whose home and environment this process takes on meanwhile."""
    environment = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="w") as folder:
        root = Path(folder).resolve()
        site = kind(root, root / "home", files)
        os.environ.clear()
        os.environ.update(site.env)
        os.chdir(site.repo)
        archie.connect.cache_clear()
        try:
            yield site
        finally:
            os.chdir("/")
            os.environ.clear()
            os.environ.update(environment)
