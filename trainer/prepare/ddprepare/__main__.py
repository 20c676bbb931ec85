from ddprepare.cli import main

raise SystemExit(main())
