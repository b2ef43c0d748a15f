# The names that the user docs of commit 7fbb007 show. Programs that use them must keep working.
flags:
  run-all: [--data-dir, --as-of, --artifact-dir, --master, --objective, --top-k, --conf, --set, --verbose]
  profile: [--data-dir, --as-of, --artifact-dir, --master, --conf, --set, --verbose]
  samples: [--data-dir, --as-of, --artifact-dir, --master, --conf, --set, --verbose]
  train: [--data-dir, --as-of, --artifact-dir, --master, --conf, --set, --verbose]
  rank: [--data-dir, --as-of, --artifact-dir, --master, --timestamp, --objective, --top-k, --conf, --set,
    --verbose]
  recommend: [--artifact-dir, --master, --user-id, --timestamp, --objective, --top-k, --explain, --conf,
    --set, --verbose]
  report: [--artifact-dir, --master, --conf, --set, --verbose]
  segments: [--data-dir, --as-of, --artifact-dir, --master, --users, --k, --assign, --conf, --set, --verbose]
  captions: [--data-dir, --as-of, --artifact-dir, --master, --captions, --conf, --set, --verbose]
  preference: [--data-dir, --as-of, --artifact-dir, --master, --train, --test, --captions, --segments,
    --users, --out, --conf, --set, --verbose]
  retrieve: [--interactions, --users, --items, --test, --candidates, --template, --top-k, --seed, --fold,
    --predict-only, --data-dir, --as-of, --artifact-dir, --master, --conf, --set, --verbose]
  blend: [--weights, --top-k, --template, --out, --master, --conf, --set, --verbose]
  svm: [--data-dir, --as-of, --artifact-dir, --master, --conf, --set, --verbose]
  policy-eval: [--log, --policy, --data-dir, --as-of, --artifact-dir, --master, --objective, --conf, --set,
    --verbose]
  allocate: [--candidates, --ads, --artifact-dir, --master, --timestamp, --objective, --top-k, --conf,
    --set, --verbose]
  experiment: [--name, --assign, --table, --users, --start, --end, --data-dir, --as-of, --artifact-dir,
    --master, --conf, --set, --verbose]
  simulate: [--out, --users, --ads, --displays, --days, --format, --seed, --conf, --set, --verbose]
settings: [timezone, as_of, min_matched_share, max_rejected_share, max_single_feature_fit, tables.user_app_behavior.path,
  tables.user_app_behavior.table, tables.user_app_behavior.columns, tables.user_app_behavior.categorical,
  tables.user_app_behavior.numeric, tables.user_app_behavior.time_format, tables.user_app_behavior.decimal,
  tables.user_order.path, tables.user_order.table, tables.user_order.columns, tables.user_order.categorical,
  tables.user_order.numeric, tables.user_order.time_format, tables.user_order.decimal, tables.ads.path,
  tables.ads.table, tables.ads.columns, tables.ads.categorical, tables.ads.numeric, tables.ads.time_format,
  tables.ads.decimal, tables.product.path, tables.product.table, tables.product.columns, tables.product.categorical,
  tables.product.numeric, tables.product.time_format, tables.product.decimal, tables.users.path, tables.users.table,
  tables.users.columns, tables.users.categorical, tables.users.numeric, tables.users.time_format, tables.users.decimal,
  tables.interactions.path, tables.interactions.table, tables.interactions.columns, tables.interactions.categorical,
  tables.interactions.numeric, tables.interactions.time_format, tables.interactions.decimal, tables.policy_log.path,
  tables.policy_log.table, tables.policy_log.columns, tables.policy_log.categorical, tables.policy_log.numeric,
  tables.policy_log.time_format, tables.policy_log.decimal, events.display, events.click, events.dwell_unit,
  labels.click_window_minutes, labels.order_window_hours, labels.long_order_window_days, labels.session_gap_minutes,
  labels.own_product_orders, split.train, split.val, split.test, features.smoothing_displays, features.recent_hours,
  features.segments_and_captions, segments.k, segments.rounds, segments.opening_days, segments.seed, captions.embedder,
  captions.model, captions.components, preference.folds, preference.neural, train.backend, train.tasks,
  train.trees, train.leaves, train.max_depth, train.learning_rate, train.min_leaf_rows, train.l2, train.feature_share,
  train.early_stopping_rounds, train.max_validation_rows, train.max_categories, train.sample_above_rows,
  train.max_rows, train.balanced_class_weights, train.refit, train.seed, gate.enabled, gate.tolerance,
  gate.max_rows, scores.dwell.ctr, scores.dwell.dwell, scores.multi.ctr, scores.multi.order, scores.multi.dwell,
  evaluation.group, rank.context, rank.max_ads, rank.click_model, rank.two_stage, rank.candidates.per_user,
  rank.candidates.above_ads, rank.candidates.preference, rank.candidates.new_ad_hours, rank.exploration.share,
  rank.exploration.seed, retrieval.models, retrieval.seeds, retrieval.folds, retrieval.holdout_seeds,
  retrieval.bootstrap_seeds, retrieval.weights, retrieval.allow_seen, retrieval.depth, retrieval.max_rows,
  retrieval.factors, retrieval.half_weight_age, retrieval.neumf.epochs, retrieval.neumf.patience, retrieval.neumf.dropout,
  retrieval.neumf.negatives, retrieval.neumf.learning_rate, retrieval.neumf.weight_decay, retrieval.als.rounds,
  retrieval.als.regularisation, retrieval.als.confidence, blend.files, blend.weights, svm.class_weights,
  svm.regularisations, svm.kernels, svm.degrees, svm.folds, svm.random_features, svm.min_correlation,
  svm.max_redundancy, svm.search_rows, svm.max_rows, svm.rounds, svm.seed, policy.alpha, policy.max_unsupported_share,
  policy.max_refreshes, allocate.maximise, allocate.candidates, allocate.period_hours, allocate.views_per_list,
  allocate.frequency_cap, allocate.frequency_hours, allocate.category_cap, allocate.floors, experiment.arms,
  experiment.control, experiment.ratios, experiment.guardrails, experiment.lower_is_better, experiment.alpha,
  mlflow.enabled, mlflow.tracking_uri, mlflow.experiment, spark]
api:
  Logs: [events, orders, ads, products, users, settings, quiet]
  Logs.samples: null
  Logs.train: []
  Logs.rank: [trained, objective, top_k, timestamp]
  Logs.predict: [trained]
  Trained.metrics: null
  Trained.predictions: null
  Trained.save: [folder]
  Trained.load: [folder]
  UserError: null
checkout_files: [conf/cluster.yaml, conf/kuairand.yaml, conf/local.yaml, conf/single_file.yaml, jobs/allocate.py,
  jobs/blend.py, jobs/captions.py, jobs/experiment.py, jobs/policy_eval.py, jobs/preference.py, jobs/profile.py,
  jobs/rank.py, jobs/recommend.py, jobs/report.py, jobs/retrieve.py, jobs/run_all.py, jobs/samples.py,
  jobs/segments.py, jobs/svm.py, jobs/train.py, scripts/submit.sh, scripts/cluster.sh]
extras: [neural, transformer]
outputs: [profile.json, rejected/user_app_behavior, samples, model/ctr.txt, model/order.txt, model/dwell.txt,
  model/model.json, model/basis.json, model/evaluated, val_predictions, test_predictions, metrics.json,
  evaluation, rankings/objective=multi/_ranking.json, one_click_recommendations_u1_multi.csv, one_click_recommendations_u1_multi_explained.csv,
  segments/users, segments/centroids, segments/centres.json, segments/columns.json, segments/assigned,
  captions, preference.json, report.html, policy_eval.json, allocation/lists, allocation/ads.parquet,
  allocation/summary.json, experiments/spring/assignment, experiments/spring/analysis.json, retrieval/lists,
  retrieval/metrics.json, retrieval/submission.csv, retrieval/members/als/model.npz, retrieval/members/als/lists,
  svm/metrics.json, svm/predictions, svm/model.json, mlflow/mlflow.db, mlflow_run.json, set_aside, history,
  next_history, snapshot, .recsys-spark/manifest]
