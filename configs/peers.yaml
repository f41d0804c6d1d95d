# mixnms against every baseline, each at its best setting, on every set of axis-aligned boxes.
annotations: $MIXNMS_DATA/coco/instances.json
detectors:
  yolox_nano: $MIXNMS_DATA/coco/candidates/yolox_nano.npz
  yolov8n: $MIXNMS_DATA/coco/candidates/yolov8n.npz
  yolov5n: $MIXNMS_DATA/coco/candidates/yolov5n.npz
  picodet_s: $MIXNMS_DATA/coco/candidates/picodet_s.npz
  yolov8m: $MIXNMS_DATA/coco/candidates/yolov8m.npz
  ssd_mobilenet_v2: $MIXNMS_DATA/coco/candidates/ssd_mobilenet_v2.npz
  detr_r50: $MIXNMS_DATA/coco/candidates/detr_r50.npz
  workers:
    files: $MIXNMS_DATA/scenes/workers.npz
    annotations: $MIXNMS_DATA/scenes/workers.json
  faces:
    files: $MIXNMS_DATA/scenes/faces.npz
    annotations: $MIXNMS_DATA/scenes/faces.json
    max_detections: 1000
  pets09:
    files: $MIXNMS_DATA/scenes/pets09.npz
    annotations: $MIXNMS_DATA/scenes/pets09.json
  stadtmitte:
    files: $MIXNMS_DATA/scenes/stadtmitte.npz
    annotations: $MIXNMS_DATA/scenes/stadtmitte.json
# What the default scorer was fitted on. It is fitted anew without each fold of their images.
fit_detectors:
  [yolox_nano, yolov8n, yolov5n, picodet_s, yolov8m, ssd_mobilenet_v2, detr_r50, workers]
folds: 4
methods:
  - use: nms
  - use: linear_soft_nms
  - use: gaussian_soft_nms
  - use: nms_voting
  - use: linear_soft_nms_voting
  - use: gaussian_soft_nms_voting
  - use: matrix_nms
  - use: wbf
  - use: nms_rescorer
  - use: mixnms
    fit: all
