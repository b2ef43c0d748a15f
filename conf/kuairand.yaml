# KuaiRand-Pure (Gao et al., CIKM 2022; CC BY-SA 4.0): one row per impression, with outcome flags.
#   recsys-spark --conf conf/kuairand.yaml --data-dir DIR
timezone: Asia/Shanghai

tables:
  user_app_behavior:
    path: log*  # the logs in the directory, as Parquet or CSV
    columns:
      ad_id: video_id
      event_time: time_ms
      click: is_click
      order: is_like  # the nearest thing to an order
      dwell: play_time_ms
    # Every other is_*, *_stay_time and long_view column is an outcome, and must stay out.
    categorical: [tab]
  ads:
    path: video_features_basic_pure.csv
    columns:
      ad_id: video_id
      creative_type: video_type
    categorical: [upload_type, music_type, tag]
    numeric: [video_duration, server_width, server_height]
  users:
    path: user_features_pure.csv
    categorical:
      - user_active_degree
      - onehot_feat0
      - onehot_feat1
      - onehot_feat2
      - onehot_feat4
      - onehot_feat5
      - onehot_feat6
      - onehot_feat9
      - onehot_feat10
      - onehot_feat11
    numeric: [follow_user_num, fans_user_num, friend_user_num, register_days, is_video_author]

events:
  dwell_unit: ms

labels:
  order_window_hours: 0.5  # a like is given while the video plays, so it is known as soon as a click
