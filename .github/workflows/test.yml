name: Test
on:
  pull_request:
  push: {branches: [main]}
  workflow_call:
permissions: {contents: read}
concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Make room for the sandbox's images and the models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: ./.github/actions/install
      - name: Lint and test, as root for the sandbox
        run: sudo env "PATH=$PATH" CI=true make test
