# Your own data: data=file data.path=... It is read as pairing/<module>_file.yaml says.
path: ???
