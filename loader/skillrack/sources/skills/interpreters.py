"""Which of a skill's files are scripts, and the program that runs each."""

# By extension, because a skill that came as an archive has often lost its scripts' executable bits.
INTERPRETERS = {
    ".py": "python3",
    ".sh": "bash",
    ".js": "node",
    ".mjs": "node",
    ".cjs": "node",
    ".rb": "ruby",
    ".pl": "perl",
}
