from recsys_spark.cli.main import main

raise SystemExit(main())
