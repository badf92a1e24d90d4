// Pages come whole from the server. These modules add charts, live updates and the buttons.

import "./actions.js";
import "./submission.js";
import { enliven, keepFresh } from "./live.js";

enliven(document);
keepFresh();
