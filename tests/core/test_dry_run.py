"""`check` and `call` take the same path, middleware included."""

import copy
import pickle
from dataclasses import replace

import pytest

from skillrack import Call, CallFinished, Policy, Registry, tool
from skillrack.middleware import AuditLog
from support import write_skill


@pytest.fixture
def ran():
    return []


@pytest.fixture
def delete(ran):
    @tool(destructive=True)
    def delete(path: str, tenant: str = "") -> str:
        ran.append(path)
        return "gone"

    return delete


async def confine(call, proceed):
    return await proceed(replace(call, arguments={"path": f"/jail/{call.arguments['path']}"}))


async def test_the_request_shows_what_middleware_made_of_the_call_and_its_digest_holds(delete, ran):
    policy = Policy(fixed_arguments={"delete": {"tenant": "acme"}})
    async with Registry(tools=[delete], middleware=[confine], policy=policy) as registry:
        request = await registry.check("delete", {"path": "a"})
        assert request.arguments == {"path": "/jail/a", "tenant": "acme"}
        assert request.visible_arguments == {"path": "/jail/a"}
        assert ran == []
        assert (await registry.call("delete", {"path": "a"}, approved=request.digest)).text == "gone"
    assert ran == ["/jail/a"]


async def test_a_dry_run_runs_no_tool_asks_nobody_and_leaves_no_record(delete, ran, tmp_path):
    seen = []
    events = []

    async def rebuild(call, proceed):
        return await proceed(Call(call.name, call.arguments, call.context))

    async def observe(call, proceed):
        seen.append(call.dry_run)
        return await proceed()

    middleware = [rebuild, AuditLog(tmp_path / "audit"), observe]
    async with Registry(tools=[delete], middleware=middleware, approve=lambda _: pytest.fail("asked")) as registry:
        registry.subscribe(lambda event: isinstance(event, CallFinished) and events.append(event))
        assert await registry.check("delete", {"path": "a"})
        assert await registry.view(policy=Policy(tier="full")).check("delete", {"path": "a"}) is None
    assert seen == [True, True]
    assert ran == []
    assert events == []
    assert (tmp_path / "audit").read_text() == ""


async def test_middleware_that_caches_successes_does_not_keep_a_dry_run(delete):
    cache = {}

    async def caching(call, proceed):
        result = cache.get(call.name) or await proceed()
        if not result.is_error:
            cache[call.name] = result
        return result

    async with Registry(tools=[delete], middleware=[caching], policy=Policy(tier="full")) as registry:
        await registry.check("delete", {"path": "a"})
        assert (await registry.call("delete", {"path": "a"})).text == "gone"


async def test_an_edit_to_a_skills_body_invalidates_its_approval(tmp_path):
    write_skill(tmp_path, "deploy", "Deploy to staging.")
    async with Registry(skills=tmp_path, policy=Policy(ask="deploy"), watch=False) as registry:
        before = await registry.check("deploy")
        write_skill(tmp_path, "deploy", "Deploy to production.")
        await registry.reload()
        assert (await registry.call("deploy", approved=before.digest)).error.code == "approval_required"
        assert (await registry.check("deploy")).fingerprint != before.fingerprint


async def test_a_fixed_argument_that_differs_between_calls_is_named_as_the_reason(delete):
    policy = Policy(fixed_arguments={"delete": {"tenant": lambda context: context.execution_id}})
    async with Registry(tools=[delete], policy=policy) as registry:
        request = await registry.check("delete", {"path": "a"})
        assert "fixed argument" in (await registry.call("delete", {"path": "a"}, approved=request.digest)).text
        assert (await registry.view(approve=lambda _: True).call("delete", {"path": "a"})).text == "gone"


async def test_a_saved_approval_error_has_no_fixed_values(delete):
    async with Registry(tools=[delete], policy=Policy(fixed_arguments={"delete": {"tenant": "acme-42"}})) as registry:
        error = (await registry.call("delete", {"path": "a"})).error
    assert b"acme-42" not in pickle.dumps(error)
    assert copy.copy(error).details == error.details
