"""A web backend with two tenants, where a destructive call is approved in a later request, on any worker.

    pip install fastapi
    ALICE_TOKEN=one BOB_TOKEN=two CAROL_TOKEN=three uvicorn backend:app --app-dir examples --workers 2

POST /calls {"name": "delete_task", "arguments": {"title": "..."}} answers 202 with an approval's id.
POST /approvals/ID then runs it.

An editor adds a server for their tenant with PUT /servers/ID {"url": "https://..."}, and a skill with POST /skills
{"text": "..."}. ALLOW_HOSTS may list hosts that are not public. The workers share only the database.
"""

import asyncio
import json
import os
import secrets
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from skillrack import ConfigError, Context, Registry, Result, Tenant, ToolError, View, tool

DATABASE = os.environ.get("DATABASE", "backend.sqlite")
ALLOW_HOSTS = os.environ.get("ALLOW_HOSTS", "").split()
USERS = {
    os.environ["ALICE_TOKEN"]: Context(user_id="alice", roles={"editor"}, tenant="acme"),
    os.environ["BOB_TOKEN"]: Context(user_id="bob", roles={"viewer"}, tenant="acme"),
    os.environ["CAROL_TOKEN"]: Context(user_id="carol", roles={"editor"}, tenant="globex"),
}


def sql(statement: str, *values: object) -> list[Any]:
    with closing(sqlite3.connect(DATABASE, timeout=30)) as database, database:
        return database.execute(statement, values).fetchall()


@tool(read_only=True, auth="user")
def list_tasks(context: Context) -> list[str]:
    """List your tasks."""
    return [title for (title,) in sql("SELECT title FROM tasks WHERE owner = ? ORDER BY title", context.user_id)]


@tool(idempotent=True, destructive=False, auth="user")
def add_task(title: str, context: Context) -> str:
    """Add a task to your list."""
    sql("INSERT OR IGNORE INTO tasks VALUES (?, ?)", context.user_id, title)
    return "Added."


@tool(destructive=True, auth="user", roles=["editor"])
def delete_task(title: str, context: Context) -> str:
    """Delete one of your tasks."""
    if not sql("DELETE FROM tasks WHERE owner = ? AND title = ? RETURNING 1", context.user_id, title):
        raise ToolError("no_such_task", f"You have no task {title!r}.")
    return "Deleted."


registry = Registry(tools=[list_tasks, add_task, delete_task])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    sql("CREATE TABLE IF NOT EXISTS tasks (owner, title, UNIQUE (owner, title))")
    sql("CREATE TABLE IF NOT EXISTS approvals (id PRIMARY KEY, owner, name, arguments, digest)")
    # A real backend would encrypt `value`, since an entry's headers hold the tenant's credentials.
    sql("CREATE TABLE IF NOT EXISTS additions (tenant, kind, name, value, UNIQUE (tenant, kind, name))")
    async with registry:
        yield


app = FastAPI(lifespan=lifespan)


def signed_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Context:
    for token, context in USERS.items():
        if secrets.compare_digest(bearer.credentials.encode(), token.encode()):
            return context
    raise HTTPException(401, "Unknown token.")


User = Annotated[Context, Depends(signed_in)]


class ToolCall(BaseModel):
    name: str
    arguments: dict[str, Any] = {}


# For each tenant, the rows of `additions` that this worker has applied.
applied: defaultdict[str, set[tuple[str, str, str]]] = defaultdict(set)
locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


async def tenant_of(user: User) -> Tenant:
    """A registry saves nothing, so each worker adds what the database has at the tenant's next request."""
    tenant = registry.tenant(user.tenant or "", allow_hosts=ALLOW_HOSTS)
    async with locks[tenant.id]:
        rows = set(await asyncio.to_thread(sql, "SELECT kind, name, value FROM additions WHERE tenant = ?", tenant.id))
        for kind, name, value in rows - applied[tenant.id]:
            if kind == "server":
                await tenant.add_server(name, json.loads(value))
            else:
                tenant.add_skill(value)
        applied[tenant.id] = rows
    return tenant


async def editors_tenant(user: User) -> Tenant:
    if "editor" not in user.roles:
        raise HTTPException(403, "Only an editor may add servers and skills.")
    return await tenant_of(user)


async def view_of(user: User) -> View:
    return (await tenant_of(user)).view(context=user)


EditorsTenant = Annotated[Tenant, Depends(editors_tenant)]
UsersView = Annotated[View, Depends(view_of)]


def answer(result: Result) -> dict[str, Any]:
    return {"text": result.text, "error": result.error and result.error.code}


@app.get("/tools")
def tools(view: UsersView) -> list[str]:
    return [each.name for each in view.tools()]


@app.put("/servers/{id}")
async def add_server(id: str, entry: dict[str, Any], tenant: EditorsTenant) -> dict[str, Any]:
    status = await tenant.add_server(id, entry)
    await asyncio.to_thread(save, tenant, "server", id, json.dumps(entry))
    return {"state": status.state, "error": status.error}


@app.post("/skills")
def add_skill(text: Annotated[str, Body(embed=True)], tenant: EditorsTenant) -> dict[str, Any]:
    skill = tenant.add_skill(text)
    save(tenant, "skill", skill.original_name, text)
    return {"name": skill.name}


def save(tenant: Tenant, kind: str, name: str, value: str) -> None:
    sql("INSERT OR REPLACE INTO additions VALUES (?, ?, ?, ?)", tenant.id, kind, name, value)


@app.exception_handler(ConfigError)
def refuse(request: Request, error: ConfigError) -> Response:
    return JSONResponse({"detail": str(error)}, 422)


@app.post("/calls")
def call(wanted: ToolCall, user: User, view: UsersView, response: Response) -> dict[str, Any]:
    result = view.call_sync(wanted.name, wanted.arguments)
    if result.error is None or result.error.code != "approval_required":
        return answer(result)
    # The digest stays here. Whoever can pass it can approve, so the client gets only an id.
    id = secrets.token_urlsafe()
    digest = result.error.details["digest"]
    sql(
        "INSERT INTO approvals VALUES (?, ?, ?, ?, ?)",
        id,
        user.user_id,
        wanted.name,
        json.dumps(wanted.arguments),
        digest,
    )
    response.status_code = 202
    return {"approval": id, "name": wanted.name, "arguments": wanted.arguments}


@app.post("/approvals/{id}")
def approve(id: str, user: User, view: UsersView) -> dict[str, Any]:
    # Taking the row out is what makes an approval good for one use.
    found = sql("DELETE FROM approvals WHERE id = ? AND owner = ? RETURNING name, arguments, digest", id, user.user_id)
    if not found:
        raise HTTPException(404, "No such approval is waiting.")
    name, arguments, digest = found[0]
    return answer(view.call_sync(name, arguments, approved=digest))
