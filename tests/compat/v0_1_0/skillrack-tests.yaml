# Uses every key that version 0.1.0 accepts, and passes with that version. Do not edit it.
cases:
  - name: the caller reaches the tool
    tool: whoami
    invoker: user
    timeout: 2.5
    context:
      user_id: u1
      token: t0ken
      agent_id: a1
      thread_id: th1
      roles: [admin]
      metadata: &plan {plan: pro, seats: 3}
    expect:
      data: [u1, t0ken, a1, th1, *plan]

  - tool: give
    invoker: model
    arguments:
      value: {<<: *plan, country: no, zip: 010, active: true, note: ~}
    expect:
      includes: {seats: 3, country: "no", zip: "010", active: true, note: null}
      contains: [pro, country]

  - name: an approved call runs
    tool: wipe
    arguments: {mark: wiped.txt}
    approve: yes
    expect:
      text: |
        wiped

  - tool: refuse
    context: {roles: admin}
    expect: {error: out_of_stock, contains: None left}
