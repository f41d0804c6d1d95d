# fuse against WBF, which gets each model's boxes after NMS.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  yolov8n + picodet_s:
    - $MIXNMS_DATA/coco/candidates/yolov8n.npz
    - $MIXNMS_DATA/coco/candidates/picodet_s.npz
  all four:
    - $MIXNMS_DATA/coco/candidates/yolox_nano.npz
    - $MIXNMS_DATA/coco/candidates/yolov8n.npz
    - $MIXNMS_DATA/coco/candidates/yolov5n.npz
    - $MIXNMS_DATA/coco/candidates/picodet_s.npz
  yolov8n + yolov8m:
    files:
      - $MIXNMS_DATA/coco/candidates/yolov8n.npz
      - $MIXNMS_DATA/coco/candidates/yolov8m.npz
    unlisted_images: skip  # YOLOv8m was run on fewer images
  yolov8n + yolov5n:
    - $MIXNMS_DATA/coco/candidates/yolov8n.npz
    - $MIXNMS_DATA/coco/candidates/yolov5n.npz
fit_detectors:  # what the default scorer was fitted on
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
folds: 4  # the default scorer has seen these images, so it is fitted anew without each fold
methods:
  - use: wbf
    best_of: {iou_threshold: [0.6, 0.7, 0.8], nms_threshold: [0.5, 0.65]}
  - use: nms
    name: NMS over everything
    best_of: {iou_threshold: [0.6, 0.65, 0.7]}
  - use: mixnms
    name: fuse
    fit: all
  - use: mixnms
    name: fuse, fitted for the ensemble
    fit: own
