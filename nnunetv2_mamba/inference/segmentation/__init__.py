"""`segment`: from a scanner's files to numbered lesions. `pipeline` calls the other modules in order."""
