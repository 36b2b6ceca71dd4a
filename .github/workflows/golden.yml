# Serves a model with the pull request's code, and compares its answers to the starter set with the recorded ones.
# To block merging, make `golden` a required status check of the branch.
name: Golden check
on:
  pull_request:
  merge_group:
  schedule: [{cron: "17 3 * * *"}]
permissions: {contents: read}
jobs:
  golden:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: ./.github/actions/install
      - name: Serve the model
        timeout-minutes: 15
        run: |
          .venv/bin/specfleet serve HuggingFaceTB/SmolLM2-135M-Instruct --max-context 512 > "$RUNNER_TEMP/server.log" 2>&1 &
          until curl --silent --fail --output /dev/null http://127.0.0.1:8000/health; do
            kill -0 $!
            sleep 1
          done
      - uses: ./.github/actions/golden
        with:
          url: http://127.0.0.1:8000
          baseline: .github/golden-baseline.json
          tolerance: 15% # the baseline comes from another processor, where a close choice may fall the other way
      - name: Show the server's log
        if: failure()
        run: cat "$RUNNER_TEMP/server.log"
