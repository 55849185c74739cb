# Written by `everyrank ci workflow github`. To change it, edit [tool.everyrank.ci].
name: tests
'on':
  push:
    branches:
      - main
  pull_request: {}
permissions:
  contents: read
defaults:
  run:
    shell: bash
    working-directory: core
jobs:
  arm-ordinary:
    runs-on: ubuntu-24.04-arm
    strategy:
      fail-fast: false
      matrix:
        shard:
          - 1
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: '3.12'
      - name: Set up
        run: 'pip install -e .  # not actions/checkout@v7'
      - name: Test
        env:
          EVERYRANK_SHARD: ${{ matrix.shard }}
        run: |-
          python -m pytest \
            --ranks-job=arm-ordinary --ranks-shard="$EVERYRANK_SHARD/1" \
            --ranks-require \
            --junitxml=".everyrank-ci/results/arm-ordinary-$EVERYRANK_SHARD.xml"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-arm-ordinary-${{ matrix.shard }}
          path: core/.everyrank-ci/results
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
  arm-distributed:
    runs-on: ubuntu-24.04-arm
    strategy:
      fail-fast: false
      matrix:
        shard:
          - 1
          - 2
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: '3.12'
      - name: Set up
        run: 'pip install -e .  # not actions/checkout@v7'
      - name: Test
        env:
          EVERYRANK_SHARD: ${{ matrix.shard }}
        run: |-
          python -m pytest \
            --ranks-job=arm-distributed --ranks-shard="$EVERYRANK_SHARD/2" \
            --ranks-require \
            --junitxml=".everyrank-ci/results/arm-distributed-$EVERYRANK_SHARD.xml" \
            --ranks-hash-seeds=2 --ranks-trace=.everyrank-ci/traces
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-arm-distributed-${{ matrix.shard }}
          path: core/.everyrank-ci/results
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: traces-arm-distributed-${{ matrix.shard }}
          path: core/.everyrank-ci/traces
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
  named-distributed:
    runs-on: ubuntu-24.04-arm
    strategy:
      fail-fast: false
      matrix:
        shard:
          - 1
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: '3.12'
      - name: Set up
        run: 'pip install -e .  # not actions/checkout@v7'
      - name: Test
        env:
          EVERYRANK_SHARD: ${{ matrix.shard }}
        run: |-
          python -m pytest \
            --ranks-job=named-distributed --ranks-shard="$EVERYRANK_SHARD/1" \
            --ranks-require \
            --junitxml=".everyrank-ci/results/named-distributed-$EVERYRANK_SHARD.xml" \
            --ranks-hash-seeds=2 --ranks-trace=.everyrank-ci/traces
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-named-distributed-${{ matrix.shard }}
          path: core/.everyrank-ci/results
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: traces-named-distributed-${{ matrix.shard }}
          path: core/.everyrank-ci/traces
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
  triage:
    needs:
      - arm-ordinary
      - arm-distributed
      - named-distributed
    if: ${{ always() }}
    runs-on: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: '3.12'
      - name: Set up
        run: 'pip install -e .  # not actions/checkout@v7'
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          merge-multiple: true
          path: core/.everyrank-ci/results
      - if: ${{ github.event_name == 'pull_request' }}
        uses: actions/cache/restore@v4
        with:
          path: core/.everyrank-ci/base
          key: everyrank-base-${{ github.event.pull_request.base.sha }}
      - uses: actions/cache/restore@v4
        with:
          path: core/.everyrank-ci/history
          key: everyrank-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: everyrank-history-
      - name: Plan
        run: |-
          mkdir -p .everyrank-ci/results .everyrank-ci/base .everyrank-ci/history .everyrank-ci/report
          python -m everyrank ci plan --json > .everyrank-ci/report/plan.json
      - name: Triage
        if: ${{ always() }}
        run: |-
          python -m everyrank ci triage .everyrank-ci/results \
            --plan .everyrank-ci/report/plan.json --base .everyrank-ci/base \
            --history .everyrank-ci/history/history.sqlite --commit "$GITHUB_SHA" \
            --store-durations .everyrank-ci/report/durations.json \
            | tee -a .everyrank-ci/report/summary.md "$GITHUB_STEP_SUMMARY"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: triage
          path: core/.everyrank-ci/report
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
      - if: ${{ always() }}
        uses: actions/cache/save@v4
        with:
          path: core/.everyrank-ci/history
          key: everyrank-history-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Keep the results as a base
        if: ${{ always() && github.event_name == 'push' }}
        run: |-
          rm -rf .everyrank-ci/base
          cp -R .everyrank-ci/results .everyrank-ci/base
      - if: ${{ always() && github.event_name == 'push' }}
        uses: actions/cache/save@v4
        with:
          path: core/.everyrank-ci/base
          key: everyrank-base-${{ github.sha }}
