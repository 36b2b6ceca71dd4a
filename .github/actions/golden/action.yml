name: Specfleet golden check
description: Fails if a server's answers have drifted. Needs Python 3.11 or later on the runner.
inputs:
  url: {description: Any OpenAI-compatible server., required: true}
  set: {description: A JSON Lines or CSV file. The starter set unless given.}
  baseline: {description: A file written by `specfleet eval --record`.}
  against: {description: A second server whose answers are the baseline.}
  tolerance: {description: The share of cases that may fail., default: 0%}
  model: {description: The first that the server lists unless given.}
  api-key: {description: For `url`.}
  against-api-key: {description: For `against`.}
  artifact: {description: The name under which the reports are kept., default: golden}
runs:
  using: composite
  steps:
    - name: Install Specfleet
      shell: bash
      run: |
        source="$GITHUB_ACTION_PATH/../../.."
        python3 -m venv "$RUNNER_TEMP/specfleet"
        "$RUNNER_TEMP/specfleet/bin/pip" install --quiet --constraint "$source/constraints.txt" "$source"
    - name: Check the answers
      shell: bash
      env:
        URL: ${{ inputs.url }}
        SET: ${{ inputs.set }}
        BASELINE: ${{ inputs.baseline }}
        AGAINST: ${{ inputs.against }}
        TOLERANCE: ${{ inputs.tolerance }}
        MODEL: ${{ inputs.model }}
        SPECFLEET_API_KEY: ${{ inputs.api-key }}
        SPECFLEET_AGAINST_API_KEY: ${{ inputs.against-api-key }}
      run: |
        "$RUNNER_TEMP/specfleet/bin/specfleet" eval "$URL" --tolerance "$TOLERANCE" \
          ${SET:+--set "$SET"} ${MODEL:+--model "$MODEL"} \
          ${BASELINE:+--baseline "$BASELINE"} ${AGAINST:+--against "$AGAINST"} \
          --junit "$RUNNER_TEMP/golden/junit.xml" --markdown "$GITHUB_STEP_SUMMARY"
    - if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/golden
