# Candidates as a deployed detector gives them: only those above 0.25.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  yolox_nano: {files: $MIXNMS_DATA/coco/candidates/yolox_nano.npz, score_cut: 0.25}
  yolov8n: {files: $MIXNMS_DATA/coco/candidates/yolov8n.npz, score_cut: 0.25}
  yolov5n: {files: $MIXNMS_DATA/coco/candidates/yolov5n.npz, score_cut: 0.25}
  picodet_s: {files: $MIXNMS_DATA/coco/candidates/picodet_s.npz, score_cut: 0.25}
  yolov8m: {files: $MIXNMS_DATA/coco/candidates/yolov8m.npz, score_cut: 0.25}
  ssd_mobilenet_v2: {files: $MIXNMS_DATA/coco/candidates/ssd_mobilenet_v2.npz, score_cut: 0.25}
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
score_thresholds: [0, 0.5]  # 0 counts every output
methods:
  - use: nms
  - use: nms
    name: NMS at 0.5
    options: {iou_threshold: 0.5}
  - use: mixnms
    fit: all
