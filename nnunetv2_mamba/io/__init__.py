"""Images, geometry, DICOM, dataset.json and model directories."""
