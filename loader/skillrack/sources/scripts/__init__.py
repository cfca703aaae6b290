"""The built-in tools that run code in the sandbox: `run_skill_script` and `run_command`."""
