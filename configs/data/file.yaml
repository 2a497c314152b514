# Select your own data with data=file data.path=PATH.
# The reader and its options depend on the experiment, and are in pairing/<module>_file.yaml.
path: ???
