# @package data
labels: true
