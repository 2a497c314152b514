# Your own labelled images, as npz or a folder for each class. See docs/continual.md.
_target_: ebmlab.data.LabelledImageFile
path: ???
size: 32  # images in folders are scaled and cropped to this
test_share: 0.2  # held out from a folder that has no train/ and test/
