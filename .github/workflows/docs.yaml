name: Docs

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  manual:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: uv run --extra dev sphinx-build --fail-on-warning docs docs/_build
      - uses: actions/upload-artifact@v6
        with:
          name: manual
          path: docs/_build
