// The preview of a table: each column's role and first values, and the problems that block a fit.

import { $, createButton, createElement, setChildren } from "../common/dom.js";
import { formatCount, formatInteger } from "../common/format.js";

const ROLE_LABELS = { feature: "Feature", label: "Label", id: "Id", other: "Skip" };
const PREVIEW_ROW_COUNT = 5;
const MAX_VISIBLE_COLUMNS = 100; // A wider table gets a search field.

/**
 * Render the preview, preserving the focus, scroll position and search text of the previous one.
 * @param {object} preview The response of `POST /preview`.
 * @param {object} handlers
 * @param {(columnRoles: object) => void} handlers.onRolesChange Receives the form fields `columns`,
 *   `exclude`, `label` and `id`, which together set every column's role.
 * @param {?() => void} handlers.onImpute If set, missing values get a button that calls it.
 */
export function renderPreview(preview, { onRolesChange, onImpute }) {
  const container = $("#preview");
  const { columns, problems } = preview;
  const focusedId = container.contains(document.activeElement) && document.activeElement.id;
  const scrollTop = $(".scrollable", container)?.scrollTop ?? 0;
  const searchText = $("#column-search", container)?.value ?? "";

  const tableBody = createElement("tbody");
  const omittedHint = createElement("p", "hint");
  const searchInput = createInput("search", "column-search", {
    placeholder: "Find a column",
    ariaLabel: "Find a column",
    value: searchText,
    onkeydown: ({ key }) => key !== "Enter", // Enter would submit the form.
    oninput: renderMatchingColumns,
  });
  function renderMatchingColumns() {
    const query = searchInput.value.toLowerCase();
    const matches = d3
      .range(columns.length)
      .filter((i) => columns[i].name.toLowerCase().includes(query));
    // If not all fit, prefer the columns that are not features: their roles need checking most.
    const visible = d3
      .sort(matches, (i) => columns[i].role === "feature")
      .slice(0, MAX_VISIBLE_COLUMNS);
    const onSelectRole = (column, role) => onRolesChange(assignRole(columns, column, role));
    setChildren(
      tableBody,
      ...d3.sort(visible).map((i) => createColumnRow(preview, i, onSelectRole)),
    );
    const omittedCount = matches.length - visible.length;
    setChildren(
      omittedHint,
      omittedCount > 0 && `And ${formatCount(omittedCount, "more column")}; search by name.`,
    );
  }
  renderMatchingColumns();

  const features = columns.filter(({ role }) => role === "feature");
  const summary = createElement(
    "p",
    "grow",
    `${formatCount(preview.n_rows, "row")}, ${formatCount(columns.length, "column")}, `,
    createElement("strong", "", formatCount(features.length, "feature")),
  );
  const headers = ["Column", "Role", "First rows"].map((title) => createElement("th", "", title));
  headers.at(-1).colSpan = PREVIEW_ROW_COUNT;
  const tableHead = createElement("thead", "", createElement("tr", "", ...headers));
  const table = createElement(
    "div",
    "scrollable",
    createElement("table", "columns", tableHead, tableBody),
  );
  const canImpute = onImpute && features.some(({ missing }) => missing);
  setChildren(
    container,
    createElement("div", "toolbar", summary, columns.length > MAX_VISIBLE_COLUMNS && searchInput),
    table,
    omittedHint,
    problems.length > 0 &&
      createElement(
        "div",
        "warning",
        ...problems.map((problem) => createElement("p", "", problem)),
        canImpute &&
          createElement("div", "toolbar", createButton("Impute with the median", onImpute)),
      ),
  );
  table.scrollTop = scrollTop;
  if (focusedId) $(`#${focusedId}`)?.focus({ preventScroll: true });
}

/** Set the role of `column`, and return the form fields. Only one column can be the id or label. */
function assignRole(columns, column, role) {
  const isExclusive = role === "label" || role === "id";
  const previousColumn = isExclusive && columns.find((other) => other.role === role);
  if (previousColumn) previousColumn.role = "other";
  column.role = role;
  const listNames = (role) =>
    columns.filter((other) => other.role === role).map(({ name }) => name);
  const [[label], [id]] = [listNames("label"), listNames("id")];
  return { columns: listNames("feature"), exclude: listNames("other"), label, id };
}

const createInput = (type, id, properties) =>
  Object.assign(createElement("input"), { type, id, ...properties });

function createColumnRow({ columns, rows }, columnIndex, onSelectRole) {
  const column = columns[columnIndex];
  const roleButtons = Object.entries(ROLE_LABELS).map(([role, label]) => {
    const radio = createInput("radio", `${role}-${columnIndex}`, {
      name: `role-${columnIndex}`,
      checked: role === column.role,
      onchange: () => onSelectRole(column, role),
    });
    return createElement("label", role, radio, label);
  });
  const roleGroup = createElement("div", "segments", ...roleButtons);
  Object.assign(roleGroup, { role: "radiogroup", ariaLabel: column.name });
  const notes = [
    column.role === "other" && column.reason,
    column.missing > 0 && `${formatInteger(column.missing)} missing`,
  ];
  const note = createElement("small", "", notes.filter(Boolean).join("; "));
  const valueCells = rows
    .slice(0, PREVIEW_ROW_COUNT)
    .map((row) => row[columnIndex])
    .map((value) => createElement("td", value === null ? "value missing" : "value", value));
  const nameCell = createElement("th", "", column.name, note);
  return createElement(
    "tr",
    column.role,
    nameCell,
    createElement("td", "", roleGroup),
    ...valueCells,
  );
}
