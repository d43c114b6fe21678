"""What a reader has to tell, or to ask, about how it understood a set of images."""

from dataclasses import dataclass, field

from arcray.core.errors import UserError
from arcray.core.progress import say, visible


@dataclass
class Remarks:
    notes: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    """Doubts about the labels, each with the options that settle it. Nothing is trained or scored on such labels."""

    def settled(self) -> list[str]:
        """The notes. Raises UserError if there is a question."""
        if self.questions:
            raise UserError(self.questions[0])
        return self.notes

    def show(self) -> None:
        for remark in dict.fromkeys([*self.notes, *self.questions]):
            say(visible(remark))
