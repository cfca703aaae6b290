import builtins
import errno
import gc
import os
import resource
from contextlib import contextmanager, suppress

import pytest

from skillrack import Registry
from support import codes, eventually, names, skill_text, write_skill


@contextmanager
def no_free_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Otherwise a collection could free the descriptors of earlier tests.
    gc.collect()
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 256), hard))
    held = []
    with suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    try:
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def test_changes_made_while_no_descriptor_is_free_apply_afterwards(tmp_path):
    root = tmp_path / "skills"
    write_skill(root, "one", description="v1").with_name("notes.md").touch()
    edited = write_skill(tmp_path, "one", description="v2")
    added = write_skill(tmp_path, "two").parent
    async with Registry(skills=root) as registry:
        with no_free_descriptors():
            edited.rename(root / "one/SKILL.md")
            added.rename(root / "two")
            await eventually(lambda: {"skill_unreadable", "skills_folder_unreadable"} <= set(codes(registry)))
            assert names(registry) == ["one", "read_skill_file"]
            assert registry.get("one").description == "v1"
        await eventually(lambda: registry.get("two") and registry.get("one").description == "v2")
        await eventually(lambda: codes(registry) == [])


async def test_a_reload_while_no_descriptor_is_free_keeps_every_skill(tmp_path):
    write_skill(tmp_path, "one", folder="group/one")
    async with Registry(skills=tmp_path, watch=False) as registry:
        with no_free_descriptors():
            await registry.reload()
        assert names(registry) == ["one"]
        assert codes(registry) == ["skills_folder_unreadable"]
        await registry.reload()
        assert codes(registry) == []


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EACCES, errno.ENOMEM], ids=errno.errorcode.get)
@pytest.mark.parametrize("function", ["open", "scandir", "stat"])
async def test_a_read_that_fails_for_a_while_is_retried(tmp_path, monkeypatch, function, number):
    path = write_skill(tmp_path, "one", description="v1")
    original = getattr(os, function)

    def fail(target, *args, **kwargs):
        if str(target).startswith(str(path.parent)):
            raise OSError(number, os.strerror(number))
        return original(target, *args, **kwargs)

    async with Registry(skills=tmp_path) as registry:
        with monkeypatch.context() as patch:
            patch.setattr(os, function, fail)
            path.write_text(skill_text("one", description="v2"))
            await eventually(lambda: codes(registry))
            assert names(registry) == ["one"]
        await eventually(lambda: codes(registry) == [] and registry.get("one").description == "v2")


@pytest.mark.parametrize("error", [OSError(errno.EMFILE, "Too many open files"), MemoryError()], ids=repr)
async def test_a_skill_whose_parser_could_not_be_imported_is_retried(tmp_path, monkeypatch, error):
    original = builtins.__import__

    def fail(name, globals=None, locals=None, fromlist=(), level=0):
        if "jinja" in (fromlist or ()):
            raise error
        return original(name, globals, locals, fromlist, level)

    write_skill(tmp_path, "one", header="template: jinja")
    monkeypatch.setattr(builtins, "__import__", fail)
    async with Registry(skills=tmp_path) as registry:
        assert codes(registry) == ["skill_unreadable"]
        monkeypatch.undo()
        await eventually(lambda: names(registry) == ["one"])
