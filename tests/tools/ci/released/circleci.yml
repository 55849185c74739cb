# Written by `everyrank ci workflow circleci`. To change it, edit [tool.everyrank.ci].
version: 2.1
jobs:
  arm-ordinary:
    docker:
      - image: cimg/python:3.12
    resource_class: medium
    parallelism: 1
    steps:
      - checkout
      - run:
          name: Set up
          working_directory: core
          command: 'pip install -e .  # not actions/checkout@v7'
      - run:
          name: Test
          working_directory: core
          command: |-
            mkdir -p .everyrank-ci/results
            shard=$((CIRCLE_NODE_INDEX + 1)) status=0
            python -m pytest \
              --ranks-job=arm-ordinary --ranks-shard="$shard/1" \
              --ranks-require \
              --junitxml=".everyrank-ci/results/arm-ordinary-$shard.xml" || status=$?
            echo "$status" > .everyrank-ci/status
      - store_test_results:
          path: core/.everyrank-ci/results
      - persist_to_workspace:
          root: core/.everyrank-ci
          paths:
            - results
      - run:
          name: Exit as pytest did
          working_directory: core
          command: exit "$(cat .everyrank-ci/status)"
  arm-distributed:
    docker:
      - image: cimg/python:3.12
    resource_class: medium
    parallelism: 2
    steps:
      - checkout
      - run:
          name: Set up
          working_directory: core
          command: 'pip install -e .  # not actions/checkout@v7'
      - run:
          name: Test
          working_directory: core
          command: |-
            mkdir -p .everyrank-ci/results
            shard=$((CIRCLE_NODE_INDEX + 1)) status=0
            python -m pytest \
              --ranks-job=arm-distributed --ranks-shard="$shard/2" \
              --ranks-require \
              --junitxml=".everyrank-ci/results/arm-distributed-$shard.xml" \
              --ranks-hash-seeds=2 --ranks-trace=.everyrank-ci/traces || status=$?
            echo "$status" > .everyrank-ci/status
      - store_test_results:
          path: core/.everyrank-ci/results
      - store_artifacts:
          path: core/.everyrank-ci/traces
          destination: traces
      - persist_to_workspace:
          root: core/.everyrank-ci
          paths:
            - results
      - run:
          name: Exit as pytest did
          working_directory: core
          command: exit "$(cat .everyrank-ci/status)"
  named-distributed:
    docker:
      - image: cimg/python:3.12
    resource_class: arm.medium
    parallelism: 1
    steps:
      - checkout
      - run:
          name: Set up
          working_directory: core
          command: 'pip install -e .  # not actions/checkout@v7'
      - run:
          name: Test
          working_directory: core
          command: |-
            mkdir -p .everyrank-ci/results
            shard=$((CIRCLE_NODE_INDEX + 1)) status=0
            python -m pytest \
              --ranks-job=named-distributed --ranks-shard="$shard/1" \
              --ranks-require \
              --junitxml=".everyrank-ci/results/named-distributed-$shard.xml" \
              --ranks-hash-seeds=2 --ranks-trace=.everyrank-ci/traces || status=$?
            echo "$status" > .everyrank-ci/status
      - store_test_results:
          path: core/.everyrank-ci/results
      - store_artifacts:
          path: core/.everyrank-ci/traces
          destination: traces
      - persist_to_workspace:
          root: core/.everyrank-ci
          paths:
            - results
      - run:
          name: Exit as pytest did
          working_directory: core
          command: exit "$(cat .everyrank-ci/status)"
  triage:
    docker:
      - image: cimg/python:3.12
    resource_class: medium
    steps:
      - checkout
      - run:
          name: Set up
          working_directory: core
          command: 'pip install -e .  # not actions/checkout@v7'
      - attach_workspace:
          at: core/.everyrank-ci
      - run:
          name: Find the base
          working_directory: core
          command: |-
            mkdir -p .everyrank-ci
            echo "$CIRCLE_SHA1" > .everyrank-ci/commit
            base="$(git merge-base HEAD origin/main || true)"
            if [ "$base" = "$CIRCLE_SHA1" ]; then base=none; fi
            echo "$base" > .everyrank-ci/base-commit
      - restore_cache:
          key: everyrank-base-{{ checksum "core/.everyrank-ci/base-commit" }}
      - restore_cache:
          key: everyrank-history-
      - run:
          name: Plan
          working_directory: core
          command: |-
            mkdir -p .everyrank-ci/results .everyrank-ci/base .everyrank-ci/history .everyrank-ci/report
            python -m everyrank ci plan --json > .everyrank-ci/report/plan.json
      - run:
          name: Triage
          working_directory: core
          when: always
          command: |-
            python -m everyrank ci triage .everyrank-ci/results \
              --plan .everyrank-ci/report/plan.json --base .everyrank-ci/base \
              --history .everyrank-ci/history/history.sqlite --commit "$CIRCLE_SHA1" \
              --store-durations .everyrank-ci/report/durations.json \
              | tee -a .everyrank-ci/report/summary.md
      - store_artifacts:
          path: core/.everyrank-ci/report
          destination: triage
      - save_cache:
          key: everyrank-history-{{ epoch }}
          paths:
            - core/.everyrank-ci/history
          when: always
      - run:
          name: Keep the results as a base
          working_directory: core
          when: always
          command: |-
            rm -rf .everyrank-ci/base
            cp -R .everyrank-ci/results .everyrank-ci/base
      - save_cache:
          key: everyrank-base-{{ checksum "core/.everyrank-ci/commit" }}
          paths:
            - core/.everyrank-ci/base
          when: always
workflows:
  tests:
    jobs:
      - arm-ordinary
      - arm-distributed
      - named-distributed
      - triage:
          requires:
            - arm-ordinary:
                - success
                - failed
                - canceled
            - arm-distributed:
                - success
                - failed
                - canceled
            - named-distributed:
                - success
                - failed
                - canceled
