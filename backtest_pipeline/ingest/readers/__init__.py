"""Read files and databases into tables of cells, independently of any study."""
