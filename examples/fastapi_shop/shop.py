"""A shop with its own login, and covey's routes under /agents. Its one model is scripted."""

import hashlib
import hmac
import os
import secrets

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel

import covey
from covey.serve import Caller, Wait
from covey.testing import ScriptedModel, call


def hashed(password: str) -> bytes:
    return hashlib.scrypt(password.encode(), salt=b"example", n=2**12, r=8, p=1)


# These stand in for the shop's database. Every account has the password in SHOP_PASSWORD.
ACCOUNTS = dict.fromkeys(
    ["customer-1", "customer-2", "staff-1"], hashed(os.environ.get("SHOP_PASSWORD", "example"))
)
SESSIONS: dict[str, str] = {}
REFUNDS: list[tuple[str, str]] = []


@covey.tool(side_effecting=True, key=["order"], approval=True)
def refund(ctx: covey.Context, order: str) -> str:
    """Refund one of the customer's orders."""
    # The customer comes from the login, so no message can ask for another's refund.
    REFUNDS.append((ctx.facts["customer"], order))
    return "refunded"


def script(request):
    if request.messages[-1].role == "tool":
        return "Your order is refunded."
    return call("refund", order="o-1")


desk = covey.Group(
    "desk",
    covey.Pipeline(["clerk"]),
    [covey.Agent("clerk", model=ScriptedModel(script), tools=[refund])],
    store=os.environ.get("DATABASE_URL", ".covey/state.db"),
)


def auth(request: Request) -> Caller | None:
    account = SESSIONS.get(request.cookies.get("session", ""))
    if account is None:
        return None
    if account.startswith("staff-"):
        return Caller(account, operator=True)
    return Caller(account, facts={"customer": account})


def tell_staff(wait: Wait) -> None:
    for request in wait.pending:
        print(f"{wait.run_id} waits: {request}", flush=True)


agents = covey.serve.app([desk], auth=auth, on_wait=tell_staff)
app = FastAPI(lifespan=agents.lifespan)
app.mount("/agents", agents)


class Login(BaseModel):
    account: str
    password: str


@app.post("/login")
def log_in(login: Login, response: Response) -> None:
    if not hmac.compare_digest(ACCOUNTS.get(login.account, b""), hashed(login.password)):
        raise HTTPException(401, "The account or the password is wrong.")
    SESSIONS[session := secrets.token_urlsafe()] = login.account
    response.set_cookie("session", session, httponly=True, samesite="strict")
