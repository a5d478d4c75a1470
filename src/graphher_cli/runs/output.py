from graphher_cli.runs.files import output_file as output_file
