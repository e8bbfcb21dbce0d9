"""Results for people and programs: terminal text, the JSON summary, the record, the model card and the HTML report."""
