from everyrank._front.cli.main import main

raise SystemExit(main())
