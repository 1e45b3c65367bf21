"""Tables, figures, reports, the viewer and exports. Nothing here decides a verdict."""
