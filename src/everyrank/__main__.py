from everyrank._frontends.cli.main import main

raise SystemExit(main())
