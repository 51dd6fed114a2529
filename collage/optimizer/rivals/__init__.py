"""The engines that a module is raced against."""
