# Written by `everyrank ci workflow github`. To change it, edit [tool.everyrank.ci].
name: tests
'on':
  push:
    branches:
      - main
  pull_request: {}
  merge_group: {}
permissions:
  contents: read
defaults:
  run:
    shell: bash
jobs:
  cpu-ordinary:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard:
          - 1
          - 2
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: '3.11'
      - name: Set up
        run: make sim stacks actionlint CONDA=conda
      - name: Test
        env:
          EVERYRANK_SHARD: ${{ matrix.shard }}
        run: |-
          .venv/bin/python -m pytest \
            --ranks-job=cpu-ordinary --ranks-shard="$EVERYRANK_SHARD/2" \
            --ranks-require \
            --junitxml=".everyrank-ci/results/cpu-ordinary-$EVERYRANK_SHARD.xml"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: results-cpu-ordinary-${{ matrix.shard }}
          path: .everyrank-ci/results
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
  cpu-distributed:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard:
          - 1
          - 2
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: '3.11'
      - name: Set up
        run: make sim stacks actionlint CONDA=conda
      - name: Name the build of the virtual GPUs
        run: |-
          mkdir -p .everyrank-ci
          .venv/bin/python -m everyrank ci build-key > .everyrank-ci/build-key
      - uses: actions/cache@v6
        with:
          path: ~/.cache/everyrank/virtual-gpu
          key: everyrank-build-${{ hashFiles('.everyrank-ci/build-key') }}
      - name: Test
        env:
          EVERYRANK_SHARD: ${{ matrix.shard }}
        run: |-
          .venv/bin/python -m pytest \
            --ranks-job=cpu-distributed --ranks-shard="$EVERYRANK_SHARD/2" \
            --ranks-require \
            --junitxml=".everyrank-ci/results/cpu-distributed-$EVERYRANK_SHARD.xml" \
            --ranks-hash-seeds=2 --ranks-trace=.everyrank-ci/traces
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: results-cpu-distributed-${{ matrix.shard }}
          path: .everyrank-ci/results
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: traces-cpu-distributed-${{ matrix.shard }}
          path: .everyrank-ci/traces
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
  sim-distributed:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard:
          - 1
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: '3.11'
      - name: Set up
        run: make sim stacks actionlint CONDA=conda
      - name: Test
        env:
          EVERYRANK_SHARD: ${{ matrix.shard }}
        run: |-
          .venv/bin/python -m pytest \
            --ranks-job=sim-distributed --ranks-shard="$EVERYRANK_SHARD/1" \
            --ranks-require \
            --junitxml=".everyrank-ci/results/sim-distributed-$EVERYRANK_SHARD.xml" \
            --ranks-hash-seeds=2 --ranks-trace=.everyrank-ci/traces \
            --ranks-device=sim
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: results-sim-distributed-${{ matrix.shard }}
          path: .everyrank-ci/results
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: traces-sim-distributed-${{ matrix.shard }}
          path: .everyrank-ci/traces
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
  triage:
    needs:
      - cpu-ordinary
      - cpu-distributed
      - sim-distributed
    if: ${{ always() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: '3.11'
      - name: Set up
        run: make sim stacks actionlint CONDA=conda
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          merge-multiple: true
          path: .everyrank-ci/results
      - if: ${{ github.event_name != 'push' }}
        uses: actions/cache/restore@v6
        with:
          path: .everyrank-ci/base
          key: everyrank-base-${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: everyrank-base-${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
      - uses: actions/cache/restore@v6
        with:
          path: .everyrank-ci/history
          key: everyrank-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: everyrank-history-
      - name: Plan
        run: |-
          mkdir -p .everyrank-ci/results .everyrank-ci/base .everyrank-ci/history .everyrank-ci/report
          .venv/bin/python -m everyrank ci plan --json > .everyrank-ci/report/plan.json
      - name: Triage
        if: ${{ always() }}
        run: |-
          .venv/bin/python -m everyrank ci triage .everyrank-ci/results \
            --plan .everyrank-ci/report/plan.json --base .everyrank-ci/base \
            --history .everyrank-ci/history/history.sqlite --commit "$GITHUB_SHA" \
            --store-durations .everyrank-ci/report/durations.json \
            | tee -a .everyrank-ci/report/summary.md "$GITHUB_STEP_SUMMARY"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: triage
          path: .everyrank-ci/report
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
      - if: ${{ always() }}
        uses: actions/cache/save@v6
        with:
          path: .everyrank-ci/history
          key: everyrank-history-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Keep the results as a base
        if: ${{ always() && github.event_name == 'push' }}
        run: |-
          rm -rf .everyrank-ci/base
          cp -R .everyrank-ci/results .everyrank-ci/base
      - if: ${{ always() && github.event_name == 'push' }}
        uses: actions/cache/save@v6
        with:
          path: .everyrank-ci/base
          key: everyrank-base-${{ github.sha }}-${{ github.run_id }}-${{ github.run_attempt }}
