"""Skills, tools and queries from fixed seeds, in the sizes and shapes of published ones."""

import json
import random
import textwrap
from functools import cache
from itertools import accumulate, product
from pathlib import Path

from harness import trivial_server

_VERBS = """get list search read create update delete generate analyze convert send export check add run find fetch
    upload compare summarize"""
_NOUNS = """file data user content text project issue message page image record document table report event task comment
    branch order invoice chart email calendar note repository commit query database folder account ticket channel
    price location video address contact payment template workflow"""
_FILLERS = "a the to and for of in or with this as from on by"
_SYLLABLES = [consonant + vowel for consonant in "bcdfglmnprstv" for vowel in "aeiou"]
_SKILL_BYTES = 7600


class Prose(random.Random):
    """Words by Zipf's law: the commonest is in about a third of all tools, and most are rare."""

    verbs = _VERBS.split()
    nouns = _NOUNS.split()
    fillers = _FILLERS.split()

    def words(self, count):
        vocabulary, weights = _vocabulary()
        return self.choices(vocabulary, cum_weights=weights, k=count)

    def sentence(self, count):
        words = [self.choice(self.fillers) if self.random() < 0.3 else word for word in self.words(count)]
        return " ".join(words).capitalize() + "."

    def names(self, count, separator):
        rare = _vocabulary()[0][100:]
        names = {}
        while len(names) < count:
            names[separator.join(map(self.choice, (self.verbs, self.nouns, rare)))] = None
        return list(names)


@cache
def _vocabulary():
    coined = random.Random(0).sample(list(product(_SYLLABLES, repeat=3)), 5000)
    words = [*Prose.nouns, *Prose.verbs, *map("".join, coined)]
    return words, list(accumulate(1 / (rank + 10) for rank in range(len(words))))


def write_skills(root, count):
    """Valid for the strictest peer, and with no bundled files, which the peers would read and skillrack would not."""
    prose = Prose(1)
    blocks = [_block(prose) for _ in range(2000)]
    mean_block = sum(map(len, blocks)) / len(blocks)
    for name in prose.names(count, "-"):
        # A gamma distribution gives the long tail of large skills.
        size = prose.gammavariate(2, (_SKILL_BYTES - 700) / 2)
        body = [f"# {name}", *prose.choices(blocks, k=round(size / mean_block))]
        for extra, share in [("Work on $ARGUMENTS.", 0.04), ("Open {{url}}, and keep `${{ env.KEY }}`.", 0.011)]:
            if prose.random() < share:
                body.append(extra)
        write_skill(root, name, _header(prose), "\n\n".join(body))
    return str(root)


def write_skill(root, name, header, body):
    path = Path(root, name, "SKILL.md")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"---\nname: {name}\n{header}\n---\n\n{body}\n", encoding="utf-8")
    return path


def _header(prose):
    text = f"{prose.sentence(prose.randint(10, 30))} Use when {prose.sentence(prose.randint(10, 30)).lower()}"
    folded = ">-\n" + textwrap.indent(textwrap.fill(text, 80), "  ")
    [description] = prose.choices([text, f"'{text}'", f'"{text}"', folded], [47, 24, 11, 18])
    optional = [
        (f'metadata:\n  category: {prose.choice(prose.nouns)}\n  version: "1.{prose.randrange(20)}"', 0.2),
        ("license: Apache-2.0", 0.18),
        ('argument-hint: "<file> [options]"', 0.15),
        ("allowed-tools: Read Grep Bash(git:*)", 0.13),
        (f"compatibility: {prose.sentence(8)}", 0.06),
    ]
    return "\n".join([f"description: {description}", *(line for line, share in optional if prose.random() < share)])


def _block(prose):
    lines = [prose.sentence(prose.randint(5, 16)) for _ in range(prose.randint(2, 5))]
    shapes = [
        " ".join(lines),
        f"## {prose.sentence(3)}\n\n" + " \N{EM DASH} ".join(lines),
        "\n".join(f"- **{prose.choice(prose.nouns)}**: `{prose.choice(prose.verbs)}()` {line}" for line in lines),
        "```bash\n"
        + "\n".join(f'{"-".join(prose.words(2))} --out "${{HOME}}/$1"  # {line}' for line in lines)
        + "\n```",
        "| Step | Note |\n|---|---|\n" + "\n".join(f"| {step} | {line} |" for step, line in enumerate(lines)),
    ]
    return prose.choice(shapes)


def tools(count, seed=2):
    """MCP definitions of about 800 bytes, with 28 words of description and 3 parameters."""
    prose = Prose(seed)
    return [_tool(prose, name) for name in prose.names(count, "_")]


def _tool(prose, name):
    shapes = [
        {"type": "string"},
        {"type": "string", "enum": prose.sample(prose.nouns, 4)},
        {"type": "integer", "minimum": 1, "default": 10},
        {"type": "array", "items": {"type": "string"}},
        {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    ]
    properties = {
        "_".join(prose.words(2)): prose.choice(shapes) | {"description": prose.sentence(prose.randint(3, 12))}
        for _ in range(prose.randint(0, 6))
    }
    return {
        "name": name,
        "description": f"{name.replace('_', ' ').capitalize()}. {prose.sentence(prose.randint(5, 45))}",
        "inputSchema": {"type": "object", "properties": properties, "required": list(properties)[:1]},
        "annotations": {"readOnlyHint": True} if prose.random() < 0.1 else {},
    }


def server_of(folder, count, seed=2):
    """The entry of a trivial server that also lists `tools(count, seed)`."""
    path = Path(folder, f"tools-{count}-{seed}.json")
    path.write_text(json.dumps(tools(count, seed)))
    return trivial_server(path)


def queries(definitions, count):
    """Pairs of a query and the tool that it is after: the tool's own three words, amid three others and a filler."""
    prose = Prose(3)
    names = [tool["name"] for tool in prose.choices(definitions, k=count)]
    return [(" ".join([*name.split("_"), prose.choice(prose.fillers), *prose.words(3)]), name) for name in names]
