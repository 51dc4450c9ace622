# These run the tools that `make lint` installs, so constraints.txt alone pins them.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        types_or: [c++, cuda]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^src/.*\.py$
        pass_filenames: false
