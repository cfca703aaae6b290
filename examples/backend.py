"""A web backend with two users, where a destructive call is approved in a later request, on any worker.

    pip install fastapi
    ALICE_TOKEN=one BOB_TOKEN=two uvicorn backend:app --app-dir examples --workers 2

POST /calls {"name": "delete_task", "arguments": {"title": "..."}} answers 202 with an approval's id.
POST /approvals/ID then runs it. The workers share only the database.
"""

import json
import os
import secrets
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from skillrack import Context, Registry, Result, ToolError, View, tool

DATABASE = os.environ.get("DATABASE", "backend.sqlite")
USERS = {
    os.environ["ALICE_TOKEN"]: Context(user_id="alice", roles={"editor"}),
    os.environ["BOB_TOKEN"]: Context(user_id="bob", roles={"viewer"}),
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


def view_of(user: Context) -> View:
    return registry.view(context=user)


def answer(result: Result) -> dict[str, Any]:
    return {"text": result.text, "error": result.error and result.error.code}


@app.get("/tools")
def tools(user: User) -> list[str]:
    return [each.name for each in view_of(user).tools()]


@app.post("/calls")
def call(wanted: ToolCall, user: User, response: Response) -> dict[str, Any]:
    result = view_of(user).call_sync(wanted.name, wanted.arguments)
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
def approve(id: str, user: User) -> dict[str, Any]:
    # Taking the row out is what makes an approval good for one use.
    found = sql("DELETE FROM approvals WHERE id = ? AND owner = ? RETURNING name, arguments, digest", id, user.user_id)
    if not found:
        raise HTTPException(404, "No such approval is waiting.")
    name, arguments, digest = found[0]
    return answer(view_of(user).call_sync(name, arguments, approved=digest))
