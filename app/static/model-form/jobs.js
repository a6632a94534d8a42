// The service's jobs, polled from `GET /jobs`, so that they survive a reload or a network outage.

import { ActivityItem } from "../common/activity.js";
import { requestJson } from "../common/api.js";
import { $, scrollToElement } from "../common/dom.js";
import { findModel, refreshModels, selectModel } from "../common/selection.js";

const POLL_INTERVAL_MILLISECONDS = 300;
const RETRY_INTERVAL_MILLISECONDS = 1000;
const STORAGE_KEY = "isomap-jobs";
const JOB_TITLES = {
  fit: "Fitting",
  refit: "Refitting",
  compact: "Compacting",
  sweep: "Sweeping neighbourhood sizes",
};

// These maps are keyed by job id. A job is tracked until the user has seen its outcome. Its value
// in `trackedJobs` is the URL's query when this tab started it, or null for another client's job.
const trackedJobs = new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY)));
const listEntries = new Map(); // {item, isFinished, isCancelRequested}
const jobHandlers = new Map(); // {onDone, failureAction, existingVersions}
let pollTimer;
let pollController;

const isUnfinished = ({ state }) => state === "queued" || state === "running";
const saveTrackedJobs = () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...trackedJobs]));

/** Poll for jobs now, and whenever the window regains focus, the network or an API key. */
export function initJobPolling() {
  for (const type of ["focus", "online", "apikeychange"]) addEventListener(type, pollJobs);
  return pollJobs();
}

/**
 * Display the progress of a job that this tab started.
 * @param {object} job The response that created the job.
 * @param {object} [handlers]
 * @param {(job: object) => boolean} [handlers.onDone] Returns true if it displayed the result.
 * @param {Action} [handlers.failureAction] The button shown if the job fails or is cancelled.
 */
export function trackJob(job, handlers = {}) {
  trackedJobs.set(job.id, location.search);
  jobHandlers.set(job.id, { ...handlers, existingVersions: findModel(job.model)?.versions });
  renderJob(job);
  pollJobs();
}

/**
 * Open a version, or only offer to if the user has selected another model or is filling in a form.
 * @param {{name: string, version: number}} model
 * @param {ActivityItem} item The entry of the upload or job that made the version.
 * @param {object} options
 * @param {?string} [options.startQuery] The URL's query when that started. Without it, the version
 *   is only offered.
 * @param {string} [options.message] An outcome that stays listed even if the version is opened.
 * @param {() => void} [options.onDismiss] Called when `item` is removed.
 */
export function announceVersion({ name, version }, item, { startQuery, message, onDismiss }) {
  const openVersion = async () => {
    await selectModel(name, version);
    scrollToElement($("#embedding"));
    scrollToElement($("#versions")); // It tells whether the version is active.
  };
  if (startQuery === location.search && $("#model-form").hidden) {
    if (message) item.showOutcome(message, { onDismiss });
    else {
      item.remove();
      onDismiss?.();
    }
    return openVersion();
  }
  const action = { label: "Open", onClick: openVersion };
  item.showOutcome(message ?? `Version ${version} is ready.`, { action, onDismiss });
  refreshModels().catch(() => {}); // The periodic refresh tries again.
}

/** Fetch the jobs now, and then periodically until all have ended. */
export async function pollJobs() {
  clearTimeout(pollTimer);
  pollController?.abort();
  const { signal } = (pollController = new AbortController());
  let delay = POLL_INTERVAL_MILLISECONDS;
  try {
    const { jobs } = await requestJson("jobs", { signal, skipKeyPrompt: true });
    const listedIds = new Set(jobs.map(({ id }) => id));
    for (const id of trackedJobs.keys()) if (!listedIds.has(id)) untrackJob(id);
    for (const job of jobs.reverse()) {
      if (isUnfinished(job) || trackedJobs.has(job.id)) renderJob(job);
    }
    if (!jobs.some(isUnfinished)) return;
  } catch (error) {
    if (signal.aborted || !trackedJobs.size) return;
    for (const { item } of listEntries.values())
      item.setProgress(`${error.message} Retrying…`, null);
    delay = RETRY_INTERVAL_MILLISECONDS;
  }
  pollTimer = setTimeout(pollJobs, delay);
}

function renderJob(job) {
  if (!trackedJobs.has(job.id)) trackedJobs.set(job.id, null);
  saveTrackedJobs();
  if (!listEntries.has(job.id)) {
    const title = [JOB_TITLES[job.kind] ?? job.kind, job.model].filter(Boolean).join(" ");
    listEntries.set(job.id, { item: new ActivityItem(title, () => cancelJob(job)) });
  }
  const entry = listEntries.get(job.id);
  if (isUnfinished(job)) return entry.item.setProgress(job.stage ?? job.state, job.progress);
  if (!entry.isFinished) showJobOutcome(job, entry);
  entry.isFinished = true;
}

function cancelJob({ id }) {
  listEntries.get(id).isCancelRequested = true;
  requestJson(`jobs/${id}`, { method: "DELETE" }).then(pollJobs, (error) =>
    listEntries.get(id)?.item.setProgress(`Not cancelled. ${error.message}`, null),
  );
}

function showJobOutcome(job, { item, isCancelRequested }) {
  const { onDone, failureAction, existingVersions } = jobHandlers.get(job.id) ?? {};
  const onDismiss = () => untrackJob(job.id);
  if (job.state !== "done") {
    const isError = job.state === "failed";
    const message = isError ? job.error : "Cancelled.";
    item.showOutcome(message, { isError, action: failureAction, onDismiss });
  } else if (onDone?.(job)) {
    onDismiss();
  } else if (job.version) {
    const options = isCancelRequested
      ? { message: `Too late to cancel: version ${job.version} is stored.` }
      : { startQuery: trackedJobs.get(job.id) };
    if (existingVersions?.includes(job.version)) {
      options.message = `No new version was made: the result is identical to version ${job.version}.`;
    }
    announceVersion({ name: job.model, version: job.version }, item, { ...options, onDismiss });
  } else {
    const { over, recommended, reason, improves } = job.result;
    const advice = improves === false ? "" : `Use ${over}=${recommended}. `;
    item.showOutcome(advice + reason, { onDismiss });
  }
}

function untrackJob(id) {
  listEntries.get(id)?.item.remove();
  for (const map of [trackedJobs, listEntries, jobHandlers]) map.delete(id);
  saveTrackedJobs();
}
