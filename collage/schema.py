"""`python -m collage.schema` prints what a settings file may hold, as JSON Schema."""

from collage.api.config.schema import json_schema

if __name__ == "__main__":
    print(json_schema())
