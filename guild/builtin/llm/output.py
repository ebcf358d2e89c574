"""A typed result: how the model is asked for one, and how its text is read as one. No I/O."""

import json
import re
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError, create_model

from guild.builtin.llm.schemas import problems, written_out
from guild.core.errors import DefinitionError

_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)


class Output:
    def __init__(self, cls: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(cls)
            schema = written_out(self._adapter.json_schema())
            # Servers take only the schema of an object.
            self._wrapped = schema.get("type") != "object"
            if self._wrapped:
                self._adapter = TypeAdapter(create_model("Result", result=(cls, ...)))
                schema = written_out(self._adapter.json_schema())
        except PydanticUserError:
            raise DefinitionError(f"output= takes a type with a JSON schema, and {cls!r} has none.") from None
        self.response_format = {"type": "json_schema", "json_schema": {"name": "result", "schema": schema}}
        # Given only a schema, a small model copies the schema's own shape.
        keys = ", ".join(f"{json.dumps(key)}: ..." for key in schema.get("properties", ()))
        self.demand = f"Answer with JSON alone, in the form {{{keys or '...'}}}"
        self.instruction = f"Your final answer must fit this schema: {json.dumps(schema)}\n{self.demand}"

    def read(self, text: str) -> Any:
        fenced = _FENCED.fullmatch(text.strip())
        value = self._adapter.validate_json(fenced[1] if fenced else text)
        return value.result if self._wrapped else value

    def mistake_in(self, text: str) -> str:
        try:
            self.read(text)
        except ValidationError as error:
            return problems(error)
        return ""
