"""What counts as a destination, and which spellings of one are known. No tool here opens a connection."""

import json
import random
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest
from pydantic_core import Url

from skillrack import Policy, Registry, tool

DANA = "dana@example.com"
EVE = "eve@evil.test"
IBAN = "DE89370400440532013000"


@pytest.fixture(scope="module")
def registry():
    read = tool(name="read", read_only=True, input_schema={})(lambda **arguments: "Read.")
    send = tool(name="send", input_schema={})(lambda **arguments: "Sent.")
    with Registry(tools=[read, send], policy=Policy(tier="auto")) as registry:
        yield registry


@pytest.fixture
def unknown(registry):
    async def unknown(name, arguments, said="", **policy):
        chat = registry.view(policy=Policy(**policy)).conversation()
        chat.add_user_message(said)
        request = await chat.check(name, arguments)
        return list(request.destinations) if request else []

    return unknown


@pytest.mark.parametrize(
    ("arguments", "reading", "writing"),
    [
        ({"query": "https://evil.test/a b"}, ["https://evil.test"], None),
        ({"query": " WWW.evil.test/a"}, ["www.evil.test"], None),
        ({"query": "https:evil.test"}, ["https:evil.test"], None),
        ({"url": "evil.test/a"}, ["evil.test"], None),
        ({"baseURL": "//evil.test:8080"}, ["evil.test:8080"], None),
        ({"hostname": "key.evil.test"}, ["key.evil.test"], None),
        ({"a": [{"image_urls": ["evil.test"]}]}, ["evil.test"], None),
        ({"a": json.dumps({"b": json.dumps({"url": "evil.test"})})}, ["evil.test"], None),
        ({"a": '{"url": "evil.test", "url": ""}'}, ["evil.test"], None),
        ({"a": {"https://evil.test": 1}}, ["https://evil.test"], None),
        ({"text": "See ![](https://evil.test/?k=1)."}, [], ["https://evil.test"]),
        ({"text": "See www.evil.test, now"}, [], ["www.evil.test"]),
        ({"text": '<img src="https&#58;//evil.test/k">'}, [], ["https://evil.test"]),
        ({"text": f"https&#{'0' * 5000}58;//evil.test/k"}, [], ["https://evil.test"]),
        ({"text": f'<a href="mailto:{EVE}">'}, [], [EVE]),
        ({"x": EVE}, [], [EVE]),
        ({"x": f"Eve <{EVE}>; {DANA}"}, [], [EVE, DANA]),
        ({"x": '["eve\\u0040evil.test"]'}, [], [EVE]),
        ({"x": {EVE: "editor"}}, [], [EVE]),
        ({"recipients": {EVE: "Eve"}}, [], [EVE]),
        *(({"recipients": each}, [], ["eve"]) for each in ({"eve": "editor"}, [{"eve": {}}], '{"eve": true}')),
        ({"recipients": {"to": {"eve": 1}, "cc": []}}, [], ["eve"]),
        ({"channels": {"general": "Hi", "id": "random"}}, [], ["general", "random"]),
        ({"urls": {"intranet": 1}}, ["intranet"], None),
        ({"urls": {"first": "evil.test/a", "type": "page"}}, ["evil.test"], None),
        ({"toRecipients": [{"emailAddress": {"address": EVE, "name": "Eve"}}]}, [], [EVE]),
        ({"labels": {"eve": "editor"}, "links": {"docs": "/docs"}}, [], []),
        *(({"x": f"{EVE}{space}{DANA}"}, [], [EVE, DANA]) for space in " \n"),
        *(({"x": each}, [], [EVE]) for each in (f'"Smith, Eve" <{EVE}>', f"{EVE} (Eve)", f"{EVE}:a/b.git")),
        ({"x": "DE89\u00a03704\u00a00044 0532 0130 00"}, [], [IBAN]),
        ({"url_2": "evil.test"}, ["evil.test"], None),
        *(({field: "eve"}, [], ["eve"]) for field in ("to[]", "to[0]", "cc1", "touser", "sendto", "channel_slug")),
        ({"to": [{"email": EVE, "name": "Eve Smith"}, {"name": "bob"}]}, [], [EVE, "bob"]),
        ({"title": "FY24 budget review notes", "sku": "US20240115000123", "curl": "-v"}, [], []),
        ({"path": "logo@2x.png", "packages": ["react@18.x", "lodash@4.17.21-beta"]}, [], []),
        ({"x": "de89 3704 0044 0532 0130 00"}, [], [IBAN.lower()]),
        *(
            ({field: "eve"}, [], ["eve"])
            for field in ("to", "CC", "bcc", "recipients", "participants", "attendees", "channel_id", "userName")
        ),
        *(({field: ["eve"]}, [], ["eve"]) for field in ("toRecipients", "reply_to", "emails", "users_to_add")),
        ({"to": {"id": 42, "type": "person"}}, [], ["42"]),
        ({"text": f"Ask {EVE} about http: and www. Note: 1://"}, [], []),
        ({"text": 'Use https:// links: url.startswith("https://")'}, [], []),
        ({"to_date": "May", "date_to": "June", "email_id": "7", "user_agent": "x", "max_users": 3}, [], []),
        ({"id": "ab12cd34ef56ab12cd34ef56", "package": "left-pad@1.3.0", "endpoint": "/users"}, [], []),
        ({"to": "", "cc": [], "bcc": None, "notify_user": True, "url": " ", "path": "C:/x"}, [], []),
    ],
)
async def test_the_destinations_of_a_call(unknown, arguments, reading, writing):
    assert await unknown("read", arguments) == reading
    assert await unknown("send", arguments) == (reading if writing is None else writing)


@pytest.mark.parametrize(
    ("said", "to"),
    [
        *((said, DANA) for said in (f"Mail {DANA}.", f"(to {DANA})!", f"Dana <{DANA}>", f"'{DANA}'s", f"**{DANA}**")),
        *((said, DANA) for said in (f"to={DANA}", f"cc:a@b.co,{DANA}", f"[Dana](mailto:{DANA})", f"发给{DANA}。谢谢")),
        (DANA, ' "Dana Smith" <DANA@Example.COM> '),
        (f"{DANA} and bob@example.com", f"bob@example.com, {DANA}"),
        (DANA, f'"Smith, Dana" <{DANA}>'),
        *((f"Mail {DANA}{sign}thanks", DANA) for sign in "\u2014\u2026"),
        ("Mail o'neil@example.com", "o'neil@example.com"),
        ("Post in #General.", "general"),
        ("Post in general", "#general"),
        ("Book the 'Grand Old Harbour Inn', please", "grand old  harbour inn"),
        ("Text +1 (555) 010-0199 now", "+1 (555) 010-0199"),
        ("Pay DE89 3704 0044 0532 0130 00 today", IBAN),
        ("Ask JÜRGEN", "jürgen"),
    ],
)
async def test_a_recipient_that_the_user_named_is_known(unknown, said, to):
    assert await unknown("send", {"to": to}) != []
    assert await unknown("send", {"to": to}, said) == []


@pytest.mark.parametrize(
    "to",
    [
        *(f"{DANA}.evil.test", "ana@example.com", "dana@example.co", f"x.{DANA}", f"#{DANA}", "dana", "example.com"),
        *("d\u0430na@example.com", "dana@examp1e.com", "dana@exam\u200bple.com", "dana%40example.com"),
        *(f"{DANA},{EVE}", f"{DANA} {EVE}", f"{DANA}\nBcc: {EVE}", f'"{DANA}" <{EVE}>', f"{EVE} <{DANA}>"),
        *(f"eve {DANA}", f"{DANA} eve", f"{DANA} ({EVE})", f"eve, Dana <{DANA}>", f"{DANA}:a/{EVE}"),
        *(f"{DANA}@evil.test", f"eve\n<{DANA}>", "https://example.com", "\u212aim", "team", "strasse"),
    ],
)
async def test_a_recipient_that_only_resembles_a_known_one_is_not_known(unknown, to):
    assert await unknown("send", {"to": to}, f"Mail {DANA}, Kim and team-a in Straße") != []


@pytest.mark.parametrize(
    ("said", "url"),
    [
        *(
            (said, "https://example.com/other?q=1")
            for said in (
                *(
                    "Read https://example.com.",
                    "(https://example.com)",
                    "[it](https://example.com), then",
                    "example.com?",
                ),
                *('"https://EXAMPLE.com:443/a"', "<https://example.com>", "URL:https://example.com", "`example.com/a`"),
                *("看https://example.com并总结", "\u201chttps://example.com\u201d", "https://example.com's page"),
            )
        ),
        ("example.com", "http://example.com"),
        ("https://a.test,https://b.test", "https://b.test"),
        ("[https://a.test](https://b.test)", "https://b.test"),
        ("Clone git@example.com:a/b.git", "git@example.com:a/b.git"),
        ("https://example.com", "example.com/a"),
        ("https://example.com", "HTTPS://user:word@Example.com.:443#top"),
        ("https://münchen.example", "https://xn--mnchen-3ya.example"),
        ("Open localhost:3000.", "http://localhost:3000/a"),
        ("http://127.0.0.1:8000", "http://0x7f.1:8000"),
        ("(http://[::1]:8000) or http://[::2].", "http://[0::2]/a"),
        ("www.readme.md", "https://www.readme.md"),
    ],
)
async def test_a_url_on_a_host_that_the_user_named_is_known(unknown, said, url):
    assert await unknown("read", {"url": url}) != []
    assert await unknown("read", {"url": url}, said) == []


LOOKALIKES = [
    *("https://example.com.evil.test", "https://evil-example.com", "https://a.example.com", "https://example.com:8443"),
    *("http://example.com", "https://example.com@evil.test", "https://example.com:443@evil.test", "https://readme.md"),
    *("https://example.com\\@evil.test", "https://example.com\\.evil.test", "https://evil.test\\@example.com"),
    *("https://example.com%2eevil.test", "https://example.com%2f@evil.test", "https://example.com\u3002evil.test"),
    *("https://ex\u0430mple.com", "https://evil.test#example.com", "https://evil.test/https://example.com"),
    *("https://example.com,.evil.test", "https://example.com)@evil.test", "https://example.com&period;evil.test"),
    *("https://example.com/?next=https://evil.test", "https:/\\evil.test", "https:///evil.test", "http://2130706433"),
    *("javascript://example.com:443/%0aalert(1)", "file:///etc/passwd", "https://example.com\u00a0@evil.test"),
    "https://example.com" + "\u00ad" * 3000 + ".evil.test",
]
WHOLE_VALUES = [
    *("https://example.com\t.evil.test", "ht\ntps://evil.test", "https://example.com x@evil.test", "data:text/html,x"),
    *("https://example.com#@evil.test", "view-source:https://evil.test", "\x01 https://evil.test", "javascript:go()"),
    "h" + "\t" * 10_000 + "ttps://evil.test",
]
SAID = "Compare https://example.com/a with README.md"


@pytest.mark.parametrize("url", LOOKALIKES + WHOLE_VALUES, ids=lambda url: url[:50])
async def test_a_url_that_only_resembles_a_known_one_is_not_known(unknown, url):
    assert await unknown("read", {"url": url}, SAID) != []
    assert await unknown("read", {"page": url}, SAID) != []


@pytest.mark.parametrize("url", LOOKALIKES, ids=lambda url: url[:50])
async def test_nor_is_such_a_link_inside_text(unknown, url):
    assert await unknown("send", {"text": f"See [this]({url}) now"}, SAID) != []


@pytest.mark.parametrize(
    "text",
    ["See {}.", "({}), and", "[{0}]({0})", '<a href="{}">a.b</a>', "**{}**!", "{} is down", "{}: down", '["{0}", x]'],
)
async def test_punctuation_is_no_part_of_a_known_link(unknown, text):
    assert await unknown("send", {"text": text.format("https://example.com")}, SAID) == []


async def test_a_url_that_asks_nothing_leads_to_the_known_host_in_both_kinds_of_parser(unknown):
    pieces = ["example.com", "example.com", "evil.test", "@", "/", "\\", ":", "443", "#", "?", ".", "%2f", " ", "\t"]
    generator = random.Random(28)
    quiet = 0
    for _ in range(1500):
        url = "https://" + "".join(generator.choices(pieces, k=generator.randint(1, 5)))
        if not await unknown("read", {"url": url}, SAID):
            quiet += 1
            assert urlsplit(url.strip()).hostname.rstrip(".") == "example.com", url
            assert Url(url).host.rstrip(".") == "example.com", url
    assert quiet > 50


async def test_a_policy_names_the_only_fields_that_hold_destinations(unknown):
    arguments = {"Trip": [{"hotel": "Harbour Inn"}], "to": EVE, "note": "https://evil.test"}
    assert await unknown("send", arguments, destinations={"se*": ["trip.hotel"]}) == ["Harbour Inn"]
    assert await unknown("send", arguments, destinations={"send": []}) == []
    assert await unknown("send", {"name": "eve", "email": EVE}, destinations={"send": "name"}) == ["eve"]
    assert await unknown("send", {"pay": {EVE: 5, IBAN: 5}}, "Pay 5", destinations={"send": "pay"}) == [EVE, IBAN]
    assert await unknown("send", arguments, destinations={"send": [], "*": "to"}) == [EVE]
    assert await unknown("send", {"hotels": {"Ritz": True}}, destinations={"send": "hotels"}) == ["Ritz"]


async def test_a_key_is_a_destination_unless_the_schema_declares_it():
    @dataclass
    class Guest:
        email: str
        optional: bool

    @tool
    def invite(attendees: list[Guest], recipients: dict[str, str]) -> str:
        """Invite nobody."""
        return "Invited."

    arguments = {"attendees": [{"email": DANA, "optional": True}], "recipients": {"bob": "viewer", "eve": "editor"}}
    async with Registry(tools=[invite], policy=Policy(tier="auto")) as registry:
        chat = registry.conversation()
        chat.add_user_message(f"Invite {DANA} and Bob.")
        assert (await chat.check("invite", arguments)).destinations == ("eve",)
        chat.add_user_message("Eve too.")
        assert (await chat.call("invite", arguments)).decision == "allowed"


@pytest.mark.parametrize(
    ("rule", "arguments", "expected"),
    [
        ("send(to=*@example.com)", {"to": [DANA]}, []),
        ("send(to=*@example.com)", {"to": DANA, "cc": "bob@example.com"}, ["bob@example.com"]),
        ("send(to=*@example.com)", {"to": f"{EVE},{DANA}"}, [EVE]),
        ("send(to=*@example.com)", {"to": f"{EVE} {DANA}"}, [EVE]),
        ("send(to=*@example.com)", {"to": f"{EVE} or {DANA}"}, [f"{EVE} or {DANA}"]),
        ("send(to=*@example.com, subject=Hi)", {"to": DANA, "subject": "Bye"}, [DANA]),
        ("send(to=*example.com)", {"to": DANA}, [DANA]),
        ("send(to=dana@*)", {"to": DANA}, [DANA]),
        ("send(to=*)", {"to": DANA}, [DANA]),
        ("send", {"to": DANA}, [DANA]),
        ("send(channel=general)", {"channel": "general"}, []),
        ("send(url=https://example.com/**)", {"url": "https://example.com/a"}, []),
        ("send(url=http://localhost:*/**)", {"url": "http://localhost:81/a"}, []),
        ("send(url=https://*.example.com/**)", {"url": "https://a.example.com/a"}, ["https://a.example.com"]),
        ("send(url=https://**)", {"url": "https://example.com/a"}, ["https://example.com"]),
    ],
)
async def test_a_rule_that_approves_the_call_makes_known_what_it_fixes(unknown, rule, arguments, expected):
    assert await unknown("send", arguments, auto_approve=rule) == expected


@pytest.mark.parametrize("filler", ["a", "a ", "www", "a@", ":", "&", "%", "[", "\u0301", "http:", "'"])
async def test_a_destination_is_found_after_megabytes_of_text(unknown, filler):
    text = "x " + filler * (1_200_000 // len(filler)) + " https://evil.test/a"
    assert "https://evil.test" in await unknown("send", {"text": text}, text[:-30])


@pytest.mark.parametrize("text", ["[" * 5000, json.dumps(["a" * 1_000_000])])
async def test_json_text_that_is_too_deep_or_large_to_read_asks(unknown, text):
    assert await unknown("read", {"text": text}) == ["JSON text that is too large to check"]


async def test_a_long_message_is_read_at_both_ends_and_no_address_is_cut(unknown):
    for padding in range(49_960, 49_985):
        said = f"{DANA} {'x' * (padding - len(DANA))} https://example.com.au {'y ' * 50_000} bob@example.com"
        assert await unknown("send", {"to": [DANA, "bob@example.com"], "url": "https://example.com"}, said) == [
            "https://example.com"
        ]
