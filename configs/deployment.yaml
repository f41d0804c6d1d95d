# As the integrations run by default: candidates above 0.1, and boxes above 0.25.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  yolox_nano: {files: $MIXNMS_DATA/coco/candidates/yolox_nano.npz, score_cut: 0.1}
  yolov8n: {files: $MIXNMS_DATA/coco/candidates/yolov8n.npz, score_cut: 0.1}
  yolov5n: {files: $MIXNMS_DATA/coco/candidates/yolov5n.npz, score_cut: 0.1}
  picodet_s: {files: $MIXNMS_DATA/coco/candidates/picodet_s.npz, score_cut: 0.1}
  yolov8m: {files: $MIXNMS_DATA/coco/candidates/yolov8m.npz, score_cut: 0.1}
  ssd_mobilenet_v2: {files: $MIXNMS_DATA/coco/candidates/ssd_mobilenet_v2.npz, score_cut: 0.1}
# What the default scorer was fitted on. It is fitted anew without each fold of their images.
fit_detectors:
  yolox_nano (raw): $MIXNMS_DATA/coco/candidates/yolox_nano.npz
  yolov8n (raw): $MIXNMS_DATA/coco/candidates/yolov8n.npz
  yolov5n (raw): $MIXNMS_DATA/coco/candidates/yolov5n.npz
  picodet_s (raw): $MIXNMS_DATA/coco/candidates/picodet_s.npz
  yolov8m (raw): $MIXNMS_DATA/coco/candidates/yolov8m.npz
  ssd_mobilenet_v2 (raw): $MIXNMS_DATA/coco/candidates/ssd_mobilenet_v2.npz
  detr_r50 (raw): $MIXNMS_DATA/coco/candidates/detr_r50.npz
  workers (raw):
    files: $MIXNMS_DATA/scenes/workers.npz
    annotations: $MIXNMS_DATA/scenes/workers.json
folds: 4
score_thresholds: [0.25]
methods:
  - use: nms
    options: {score_threshold: 0.25}
    grid: {iou_threshold: [0.7, 0.5, 0.45]}
  - use: mixnms
    options: {score_threshold: 0.25}
    fit: all
