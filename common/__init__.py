"""What has to be right once and no paper cares how: token ids, packing, shards and run folders."""
