"""One module per file format, each with `read_header`, `read_voxels` and `write_image`. Use `io.images`."""
