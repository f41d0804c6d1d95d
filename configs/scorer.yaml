# Whether the scorer suits a family of detectors that it was not fitted on.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  yolov8n: {files: $MIXNMS_DATA/coco/candidates/yolov8n.npz, family: yolov8}
  yolov8m: {files: $MIXNMS_DATA/coco/candidates/yolov8m.npz, family: yolov8}
  picodet_s: $MIXNMS_DATA/coco/candidates/picodet_s.npz
  ssd_mobilenet_v2: $MIXNMS_DATA/coco/candidates/ssd_mobilenet_v2.npz
# What the default scorer was fitted on. It is fitted anew without each fold of their images.
fit_detectors:
  yolox_nano (raw): $MIXNMS_DATA/coco/candidates/yolox_nano.npz
  yolov8n (raw): {files: $MIXNMS_DATA/coco/candidates/yolov8n.npz, family: yolov8}
  yolov5n (raw): $MIXNMS_DATA/coco/candidates/yolov5n.npz
  picodet_s (raw): $MIXNMS_DATA/coco/candidates/picodet_s.npz
  yolov8m (raw): {files: $MIXNMS_DATA/coco/candidates/yolov8m.npz, family: yolov8}
  ssd_mobilenet_v2 (raw): $MIXNMS_DATA/coco/candidates/ssd_mobilenet_v2.npz
  detr_r50 (raw): $MIXNMS_DATA/coco/candidates/detr_r50.npz
  workers (raw):
    files: $MIXNMS_DATA/scenes/workers.npz
    annotations: $MIXNMS_DATA/scenes/workers.json
    family: yolov8
folds: 2
methods:
  - use: nms
  - use: mixnms
    name: fitted on the other families
    fit: others
