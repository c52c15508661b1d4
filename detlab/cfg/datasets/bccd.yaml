# BCCD: blood cells in 364 images, labelled by cosmicad and akshaylamba. MIT licence.
train: BCCD_Dataset-master/BCCD/ImageSets/Main/train.txt
val: BCCD_Dataset-master/BCCD/ImageSets/Main/val.txt
test: BCCD_Dataset-master/BCCD/ImageSets/Main/test.txt

archives:  # GitHub packs a branch on request, so there is no checksum that lasts
  - url: https://github.com/Shenggan/BCCD_Dataset/archive/refs/heads/master.zip
