# mixnms against torchvision's NMS at its best threshold.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  yolox_nano: $MIXNMS_DATA/coco/candidates/yolox_nano.npz
  yolov8n: $MIXNMS_DATA/coco/candidates/yolov8n.npz
  yolov5n: $MIXNMS_DATA/coco/candidates/yolov5n.npz
  picodet_s: $MIXNMS_DATA/coco/candidates/picodet_s.npz
folds: 4  # the default scorer has seen these images, so it is fitted anew without each fold
methods:
  - use: nms
  - use: nms
    name: NMS at
    grid: {iou_threshold: [0.5, 0.7]}
  - use: mixnms
    fit: all
