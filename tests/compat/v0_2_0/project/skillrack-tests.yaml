# `skillrack test` runs these in order, each through the checkpoint.
cases:
  - name: the skill takes a URL
    tool: summarize-url
    arguments: {url: "https://example.com"}
    expect:
      contains: "Given the URL: https://example.com"

  - name: a note is saved
    tool: notes__write_note
    arguments: {name: skillrack-test, text: Buy milk}
    expect:
      contains: Saved

  - name: it reads back
    tool: notes__read_note
    arguments: {name: skillrack-test}
    expect:
      text: Buy milk

  - name: deleting it is stopped without approval
    tool: notes__delete_note
    arguments: {name: skillrack-test}
    expect:
      error: approval_required

  - name: and runs with approval
    tool: notes__delete_note
    arguments: {name: skillrack-test}
    approve: true
    expect:
      data: {result: Deleted "skillrack-test".}
