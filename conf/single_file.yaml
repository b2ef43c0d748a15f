# One file of events, whose rows also describe the ad, from visitors known only by their session.
#   recsys-spark svm --conf conf/single_file.yaml --data-dir DIR
tables:
  user_app_behavior:
    path: events.csv
    columns: {user_id: session_id, event_time: timestamp}
    categorical: [story_id]  # the SVM gets tiers of each story's past displays and clicks
  ads:
    path: events.csv
    categorical: [advertiser, ad_size]
