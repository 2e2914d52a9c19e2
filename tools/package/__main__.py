from tfrecordfs.tools.cli import main

main()
