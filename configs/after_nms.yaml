# Input that has already been through NMS.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  yolox_nano: {files: $MIXNMS_DATA/coco/candidates/yolox_nano.npz, after_nms: 0.65}
  yolov8n: {files: $MIXNMS_DATA/coco/candidates/yolov8n.npz, after_nms: 0.65}
  yolov5n: {files: $MIXNMS_DATA/coco/candidates/yolov5n.npz, after_nms: 0.65}
  picodet_s: {files: $MIXNMS_DATA/coco/candidates/picodet_s.npz, after_nms: 0.65}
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
methods:
  - use: nms
    name: unchanged
    options: {iou_threshold: 1}
  - use: mixnms
    fit: all
